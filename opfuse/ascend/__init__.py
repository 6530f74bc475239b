"""Deployment to Huawei Ascend. Nothing here has run on an NPU."""
