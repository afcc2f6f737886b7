"""`/v1/responses`"""
