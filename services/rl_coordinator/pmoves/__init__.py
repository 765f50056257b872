"""What exists only for PMOVES: sessions, and the record in Supabase."""
