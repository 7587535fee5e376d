<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>spoutline</groupId>
  <artifactId>storm-home</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <description>The jars of a Storm installation: its daemons, its client and ZooKeeper</description>

  <dependencies>
    <dependency>
      <groupId>org.apache.storm</groupId>
      <artifactId>storm-server</artifactId>
      <version>2.8.3</version>
    </dependency>
  </dependencies>
</project>
