variable "name" {
  description = "Names the cluster, and starts every other name."
  type        = string
  validation {
    condition     = can(regex("^[a-z0-9][a-z0-9-]{0,27}$", var.name))
    error_message = "Use up to 28 lower-case letters, digits and hyphens."
  }
}

variable "image" {
  description = "The image built from the Dockerfile, with its tag."
  type        = string
}

variable "architecture" {
  description = "The image's: X86_64 or ARM64."
  type        = string
  default     = "X86_64"
}

variable "stream_arn" {
  description = "The Kinesis stream that DSQL writes to."
  type        = string
}

variable "config" {
  description = "The text of mirror.toml. It shows in the task definition, so put passwords in `secrets`."
  type        = string
  validation {
    condition     = !can(regex("(?m)^\\s*file\\s*=", var.config))
    error_message = "A task has no files. Remove `file` from [schema], and pass the statements as schema_sql."
  }
}

variable "schema_sql" {
  description = "CREATE TABLE statements, without a [database]. A task definition holds 64 KiB in all."
  type        = string
  default     = null
}

variable "policy" {
  description = "The text of the iam-policy.json that `init` writes. The module adds each group's state and consumer."
  type        = string
}

variable "groups" {
  description = "One mirror each. include and exclude replace those under [tables]. No table may be in two groups."
  type = list(object({
    name       = string
    include    = optional(list(string))
    exclude    = optional(list(string))
    cpu        = optional(number, 1024)
    memory_mib = optional(number, 2048)
    standby    = optional(bool, false)
  }))
  default = [{ name = "all" }]
  validation {
    condition     = alltrue([for group in var.groups : can(regex("^[a-z0-9][a-z0-9-]{0,27}$", group.name))])
    error_message = "Name each group with up to 28 lower-case letters, digits and hyphens."
  }
}

variable "environment" {
  description = "More variables for every task."
  type        = map(string)
  default     = {}
}

variable "secrets" {
  description = "Variables for every task, each from the ARN of a Secrets Manager secret or an SSM parameter."
  type        = map(string)
  default     = {}
}

variable "secret_kms_key_arns" {
  description = "The customer-managed keys of `secrets`, if they have any."
  type        = list(string)
  default     = []
}

variable "state_kms_key_arn" {
  description = "A customer-managed key for the state bucket. The stream's and the sink's keys come with `policy`."
  type        = string
  default     = null
}

variable "start" {
  description = "False creates everything but runs no task, so that the roles can first be granted access to the database."
  type        = bool
  default     = true
}

variable "vpc_id" {
  description = "The VPC of the subnets."
  type        = string
}

variable "subnet_ids" {
  description = "Subnets that reach AWS's APIs, the database and the sink."
  type        = list(string)
}

variable "assign_public_ip" {
  description = "For public subnets with no NAT gateway."
  type        = bool
  default     = false
}

variable "http_cidrs" {
  description = "Who may read the status page and metrics, which ask for no password."
  type        = set(string)
  default     = []
}

variable "alarm_actions" {
  description = "ARNs to notify, such as an SNS topic's."
  type        = list(string)
  default     = []
}

variable "max_lag_seconds" {
  description = "The lag that raises an alarm when it lasts ten minutes."
  type        = number
  default     = 600
}

variable "log_retention_days" {
  description = "How long CloudWatch keeps the logs."
  type        = number
  default     = 30
}
