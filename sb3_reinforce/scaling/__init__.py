"""Independence of units: one scale for inputs, one for returns, and the coordinates in which steps are taken."""
