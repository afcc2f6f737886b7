"""This package follows a checkpoint's `response_template`, whose meaning the transformers library defines.

Such a template divides a reply into regions, each between an opening and a closing pattern, and says how to parse each.
"""
