"""The flags and settings files of the scripts that the recipes replace."""
