"""Exposure and colour per photo: fitted for training photos, and borrowed for other views."""
