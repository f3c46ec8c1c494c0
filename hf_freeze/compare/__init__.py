"""`hf-freeze compare`: tuned models beside their base, on the user's own data."""
