"""Mixture-of-experts layers. docs/experts.md is the manual."""
