"""One module per report topic. Each builds one or more `Section`s."""
