"""What exists only for PMOVES: geometry packets, and its routes."""
