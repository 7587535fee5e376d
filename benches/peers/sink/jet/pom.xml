<?xml version="1.0" encoding="UTF-8"?>
<!-- Lists the jars that Relay.java needs. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>spoutline</groupId>
  <artifactId>jet-relay</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>com.hazelcast.jet.contrib</groupId>
      <artifactId>http</artifactId>
      <version>0.1</version>
    </dependency>
    <dependency>
      <groupId>com.hazelcast.jet</groupId>
      <artifactId>hazelcast-jet</artifactId>
      <version>4.3</version>
    </dependency>
  </dependencies>
</project>
