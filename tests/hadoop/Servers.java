import java.io.File;
import java.io.FileOutputStream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

/** HDFS, and YARN with two NodeManagers, until standard input ends. Arguments: a folder, and name=value settings. */
public class Servers {
  public static void main(String[] arguments) throws Exception {
    int code = 1;
    try {
      serve(new File(arguments[0]), arguments);
      code = 0;
    } catch (Throwable error) {
      error.printStackTrace();
    }
    System.exit(code);
  }

  static void serve(File folder, String[] arguments) throws Exception {
    Configuration settings = new YarnConfiguration();
    Configuration forClients = new Configuration(false);
    for (int number = 1; number < arguments.length; number++) {
      String[] pair = arguments[number].split("=", 2);
      settings.set(pair[0], pair[1]);
      forClients.set(pair[0], pair[1]);
    }
    try (MiniDFSCluster hdfs = new MiniDFSCluster.Builder(settings, new File(folder, "hdfs")).build();
        MiniYARNCluster yarn = new MiniYARNCluster("yarn", 2, 1, 1)) {
      hdfs.getFileSystem().mkdirs(new Path("."));
      yarn.init(settings);
      yarn.start();
      if (!yarn.waitForNodeManagersToConnect(60_000)) {
        throw new IllegalStateException("The NodeManagers have not come.");
      }
      for (String name : new String[] {
        "fs.defaultFS", YarnConfiguration.RM_ADDRESS, YarnConfiguration.RM_SCHEDULER_ADDRESS,
        YarnConfiguration.RM_WEBAPP_ADDRESS
      }) {
        forClients.set(name, yarn.getConfig().get(name));
      }
      File written = new File(folder, "written.xml");
      try (FileOutputStream file = new FileOutputStream(written)) {
        forClients.writeXml(file);
      }
      written.renameTo(new File(folder, "conf/core-site.xml"));
      System.in.read();
    }
  }
}
