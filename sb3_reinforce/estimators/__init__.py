"""The mathematics: returns, baselines, scores, traces and steps. Nothing here knows an env, callback or logger."""
