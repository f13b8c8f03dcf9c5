"""From a folder or a hub id to a pipeline on its device, with its LoRAs."""
