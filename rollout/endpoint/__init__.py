"""An OpenAI-compatible endpoint, through which a user's own agent plays episodes.

`protocol` reads and writes OpenAI's messages, and `server` carries them. `history` finds the tokens
that a request continues, and `turns` samples the reply. `episode` ties them to one of the `agents`.
"""
