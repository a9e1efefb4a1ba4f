"""`audit.rows`: what a compressed cache costs on the user's own rows, teacher-forced through the real engine."""
