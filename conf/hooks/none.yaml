# No hooks: the run records its metrics only.
{}
