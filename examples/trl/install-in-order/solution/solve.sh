#!/bin/bash
pkg fetch
pkg build
pkg install
