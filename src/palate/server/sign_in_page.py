"""The page that a browser shows when its user cancels the prompt for the token."""

SIGN_IN_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Sign in to Palate</title>
<h1>This page needs a token</h1>
<ol>
  <li>Ask whoever runs this server for its token. It is the value of <code>PALATE_TOKEN</code>.</li>
  <li><a href="">Reload this page</a>, and your browser asks you to sign in.</li>
  <li>Type any user name, and the token as the password.</li>
</ol>
</html>
"""
