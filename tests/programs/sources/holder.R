held <- runif(25e6)
cat("up\n")
while (!file.exists("go")) Sys.sleep(0.05)
cat(length(held), "\n")
