"""The database, the artifact store and Supabase."""
