package main

import (
	"bytes"
	"fmt"
	"os"
	"time"
)

func main() {
	held := bytes.Repeat([]byte{1}, 200<<20)
	fmt.Println("up")
	for _, missing := os.Stat("go"); missing != nil; _, missing = os.Stat("go") {
		time.Sleep(50 * time.Millisecond)
	}
	fmt.Println(bytes.Count(held, []byte{1}))
}
