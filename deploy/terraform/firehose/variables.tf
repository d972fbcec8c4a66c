variable "name" {
  description = "The Firehose stream's name; it starts every other name."
  type        = string
  validation {
    condition     = can(regex("^[a-z0-9][a-z0-9-]{0,28}$", var.name))
    error_message = "Use up to 29 lower-case letters, digits and hyphens."
  }
}

# `dsql-mirror init` writes the next three to firehose/routing.auto.tfvars.json.

variable "mode" {
  description = "merge or append, as under [sink]."
  type        = string
  validation {
    condition     = contains(["merge", "append"], var.mode)
    error_message = "Expected merge or append."
  }
}

variable "routing_query" {
  description = "The jq query that finds a flat record's table and operation."
  type        = string
}

variable "tables" {
  description = "Iceberg tables in this account's Glue catalog. They must exist already."
  type        = list(object({ database = string, table = string, unique_keys = list(string) }))
}

variable "warehouse_bucket" {
  description = "The name of the bucket that holds the tables."
  type        = string
}

variable "kms_key_arns" {
  description = "The customer-managed keys of the warehouse bucket and of the Kinesis stream, if they have any."
  type        = list(string)
  default     = []
}

variable "lake_formation" {
  description = "Lake Formation governs the tables. Grant the role access to them there too."
  type        = bool
  default     = false
}

variable "transform" {
  description = "Read Kinesis through a Lambda, whose zip holds bootstrap, mirror.toml and schema.sql. Null: Direct PUT, from the mirror."
  type = object({
    stream_arn   = string
    zip          = string
    architecture = optional(string, "x86_64")
  })
  default = null
}

variable "buffer_seconds" {
  description = "How long Firehose gathers records for one commit."
  type        = number
  default     = 60
}

variable "alarm_actions" {
  description = "ARNs to notify, such as an SNS topic's."
  type        = list(string)
  default     = []
}
