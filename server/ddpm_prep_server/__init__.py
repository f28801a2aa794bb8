"""The ddpm-prep server and command line. Importing this package needs only the base install."""

from ddpm_prep_server.embedding import embedded

__all__ = ["embedded"]
