"""The mathematics: returns, baselines, traces and steps. Nothing here knows an env, callback or logger."""
