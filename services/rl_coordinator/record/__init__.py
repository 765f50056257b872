"""The optional record in Supabase, for the rest of a platform. Its outage stops nothing else."""
