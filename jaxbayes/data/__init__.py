"""Reading, validation and alignment of user data."""
