"""Config files, the authors' settings and the papers' tables, as data."""
