"""The MTP layers that some models bring, as their draft."""
