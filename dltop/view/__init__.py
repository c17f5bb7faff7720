"""Lays snapshots out as styled lines, for the screen and for printed text alike. It measures nothing."""
