"""One file per method. Every `Trainer` subclass in this folder is registered under its class name."""
