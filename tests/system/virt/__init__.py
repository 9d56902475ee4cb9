"""Hosts with a real libvirtd, and guests for them."""
