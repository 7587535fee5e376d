<?xml version="1.0" encoding="UTF-8"?>
<!-- Only names the libraries of Peer.java, which the run script compiles. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>spoutline</groupId>
  <artifactId>pubsub-peer</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>com.google.cloud</groupId>
      <artifactId>google-cloud-pubsub</artifactId>
      <version>1.132.2</version>
    </dependency>
  </dependencies>
</project>
