"""This package decides who is asking, and how much each tenant may ask for."""
