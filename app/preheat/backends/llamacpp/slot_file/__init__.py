"""These modules read and write the files through which a slot's state passes."""
