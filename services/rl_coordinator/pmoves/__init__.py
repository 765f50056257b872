"""What exists only for PMOVES: sessions, the copy in Supabase, and its metrics and statistics."""
