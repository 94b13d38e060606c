"""Devices and hosts: the mesh, sharding, collectives and platform-specific settings."""
