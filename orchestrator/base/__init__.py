"""What every other package needs: errors, frozen models, the state folder and masking."""
