"""`specroll bench`: does speculation pay, on this task and this hardware?"""
