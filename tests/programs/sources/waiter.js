if (process.argv[2]) process.on(process.argv[2], () => console.log("heard"));
console.log("up");
const timer = setInterval(() => require("fs").existsSync("go") && clearInterval(timer), 50);
