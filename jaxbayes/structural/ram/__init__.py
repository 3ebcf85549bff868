"""The parameter table of a reticular action model (RAM), and the moments that it implies."""
