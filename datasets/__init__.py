"""One file per dataset. Every `Dataset` subclass in this folder is registered under its class name."""
