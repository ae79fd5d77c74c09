#!/bin/bash
pkg fetch
pkg build
pkg check
pkg install
