"""Model folders on disk: how diffusers lays them out, and our quantised format."""
