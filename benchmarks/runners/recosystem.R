# Fit recosystem on the arrays in the working directory. Arguments are its options, as name=value.
library(recosystem)

read_indices <- function(name) readBin(name, "integer", file.size(name) / 4)
user <- read_indices("train_user")
item <- read_indices("train_item")
rating <- readBin("train_rating", "double", length(user))
test_user <- read_indices("test_user")
test_item <- read_indices("test_item")

options <- list(costp_l1 = 0, costq_l1 = 0, verbose = FALSE)
for (pair in strsplit(commandArgs(trailingOnly = TRUE), "=")) {
  options[[sub("^threads$", "nthread", pair[1])]] <- as.numeric(pair[2])
}

set.seed(1) # Unseeded, the fit can stall at a far higher error.
model <- Reco()
seconds <- system.time({
  model$train(data_memory(user, item, rating), out_model = NULL, opts = options)
  predictions <- model$predict(data_memory(test_user, test_item), out_memory())
})[["elapsed"]]

writeBin(as.double(predictions), "predictions")
writeLines(format(seconds), "seconds")
