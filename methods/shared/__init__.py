"""Components that several methods share. Plugins may import `norms`, `losses` and `copies`."""
