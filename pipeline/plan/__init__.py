"""The builder that users write against, and the planner that cuts what they build into stages."""
