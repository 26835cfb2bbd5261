"""What released programs and files rely on."""
