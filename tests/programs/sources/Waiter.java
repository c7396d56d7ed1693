public class Waiter {
  public static void main(String[] signals) throws Exception {
    for (String name : signals) sun.misc.Signal.handle(new sun.misc.Signal(name), s -> System.out.println("heard"));
    System.out.println("up");
    while (!new java.io.File("go").exists()) Thread.sleep(50);
    System.out.println("done");
  }
}
