<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <appenders>
    <File name="log" fileName="${sys:storm.log.dir}/${sys:storm.id:-daemon}-${sys:worker.port:-0}-${sys:logfile.name}">
      <PatternLayout pattern="%d{HH:mm:ss.SSS} %p %c{1} %m%n"/>
    </File>
  </appenders>
  <loggers>
    <logger name="org.apache.storm.shade" level="warn"/>
    <root level="info">
      <appender-ref ref="log"/>
    </root>
  </loggers>
</configuration>
