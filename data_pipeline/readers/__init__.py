"""Any supported file in, dialogues out: sources → text → frames → records."""
