"""Getting experience: acting, stepping envs, and collecting whole episodes."""
