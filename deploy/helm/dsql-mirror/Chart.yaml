apiVersion: v2
name: dsql-mirror
description: Mirrors Aurora DSQL tables into Apache Iceberg, PostgreSQL or Firehose
type: application
version: 0.1.0
appVersion: 0.1.0
