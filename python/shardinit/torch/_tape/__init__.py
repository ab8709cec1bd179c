"""The recorded steps, the keys of their draws, and their replay."""
