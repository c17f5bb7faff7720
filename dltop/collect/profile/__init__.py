"""Where the time of fetching goes, by line and by stage."""
